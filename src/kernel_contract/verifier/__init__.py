"""The Verifier, and the ways by which its jobs reach judges."""
