"""The processes of a run: their settings, ranks, signals and requeueing."""
