"""The search for the first image on which a job fails."""
