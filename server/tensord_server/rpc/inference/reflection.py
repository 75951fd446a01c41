"""Lets reflection describe the service under its public name, which its own file doesn't have."""

from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.protobuf.descriptor_pool import DescriptorPool

from tensord_server.rpc.inference.service import PUBLIC_PACKAGE, SERVICE


def pool_with(*files: bytes) -> DescriptorPool:
    """It and these serialized files. In the default pool, the name would clash with others'."""
    pool = DescriptorPool()
    for file in (SERVICE.file.serialized_pb, *files):
        pool.AddSerializedFile(file)
    alias = FileDescriptorProto(
        name=f"{PUBLIC_PACKAGE}.proto",
        package=PUBLIC_PACKAGE,
        dependency=[SERVICE.file.name],
        syntax="proto3",
    )
    SERVICE.CopyToProto(alias.service.add())
    pool.AddSerializedFile(alias.SerializeToString())
    return pool
