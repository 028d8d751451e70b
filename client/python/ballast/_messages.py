"""The API's protobuf messages, and the records that users get in their place."""

import functools
from collections.abc import Callable
from datetime import timezone
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, json_format, message_factory

from ballast import records

# A pool of our own cannot clash with a program's own copy of these files.
_POOL = descriptor_pool.DescriptorPool()
for _file in descriptor_pb2.FileDescriptorSet.FromString(records._DESCRIPTORS).file:
    _POOL.Add(_file)

METHODS = {
    method.name: method
    for service in ("Coordinator", "Storage")
    for method in _POOL.FindServiceByName(f"ballast.v1.{service}").methods
}


def message_class(name: str) -> Any:
    return message_factory.GetMessageClass(_POOL.FindMessageTypeByName(f"ballast.v1.{name}"))


def is_repeated(field: Any) -> bool:
    # protobuf 7 has no `label`, and protobuf 5 no `is_repeated`.
    return not field.has_presence and isinstance(field.default_value, list)


def is_map(field: Any) -> bool:
    return field.message_type is not None and field.message_type.GetOptions().map_entry


def to_record(message: Any) -> Any:
    readers = _readers(message.DESCRIPTOR)
    return getattr(records, message.DESCRIPTOR.name)(
        **{name: read(message) for name, read in readers}
    )


@functools.cache
def _readers(descriptor: Any) -> list[tuple[str, Callable[[Any], Any]]]:
    """Worked out once for each type, since a job may have a million steps."""
    return [(field.name, _reader(field)) for field in descriptor.fields]


def _reader(field: Any) -> Callable[[Any], Any]:
    name = field.name
    if is_map(field):
        convert = _converter(field.message_type.fields_by_name["value"])
        return lambda message: {k: convert(v) for k, v in getattr(message, name).items()}
    convert = _converter(field)
    if is_repeated(field):
        return lambda message: [convert(item) for item in getattr(message, name)]
    if field.has_presence:
        return lambda message: convert(getattr(message, name)) if message.HasField(name) else None
    return lambda message: convert(getattr(message, name))


def _converter(field: Any) -> Callable[[Any], Any]:
    if field.enum_type is not None:
        names = {value.number: value.name for value in field.enum_type.values}
        # A later server may know more values.
        return lambda number: names.get(number, str(number))
    if field.message_type is None:
        return lambda value: value
    if field.message_type.name == "Timestamp":
        return lambda time: time.ToDatetime(timezone.utc)
    if field.message_type.name == "JobSpec":
        return lambda spec: json_format.MessageToDict(spec, preserving_proto_field_name=True)
    return to_record
