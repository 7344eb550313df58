"""Finding, validating and minimising a fix."""
