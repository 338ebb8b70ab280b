"""The jobs that `stoker batch` runs: one for each kind of input."""
