"""The Verifier, and the judge process behind it."""
