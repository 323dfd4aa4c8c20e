"""Intake: finds requests on GitHub, admits or refuses them, and notices when they are withdrawn."""
