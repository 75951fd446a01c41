"""gRPC and HTTP. This layer only translates."""
