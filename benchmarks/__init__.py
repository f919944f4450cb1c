"""relit beside its peers. Start these with benchmarks/run; docs/benchmarks.md gives the method."""
