"""The issue that stays open while a run fails."""
