"""The `kcontract` command."""
