"""The long-running service that connects a capture source, the pipeline and the outputs."""
