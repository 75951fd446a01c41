"""The Open Inference Protocol, as a translation to models and sessions."""
