"""The problem and the two kernels that `kcontract demo` judges."""
