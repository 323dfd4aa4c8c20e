"""The forms that a run file's values take."""
