"""Writes ballast/records.py from the .proto files. `./dev build` and every package build run this.

The result is not committed, so it cannot fall behind. It holds descriptors and not protoc's own
Python, which refuses to load under any protobuf older than that protoc.
"""

import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

from google.protobuf.descriptor_pb2 import (
    DescriptorProto,
    FieldDescriptorProto,
    FileDescriptorProto,
    FileDescriptorSet,
)

HERE = Path(__file__).resolve().parent
# pip's builds bring grpcio-tools; conda's libprotobuf brings protoc.
PROTOC = [sys.executable, "-m", "grpc_tools.protoc"] if find_spec("grpc_tools") else ["protoc"]
SERVICES = ["ballast/v1/coordinator.proto", "ballast/v1/storage.proto"]
# What the client returns. The records inside these come along.
RETURNED = ["Job", "Step", "Event", "Checkpoint", "Evaluation", "Row", "Comparison", "Sweep"]

Field = FieldDescriptorProto
SCALARS = {
    Field.TYPE_BOOL: "bool",
    Field.TYPE_BYTES: "bytes",
    Field.TYPE_DOUBLE: "float",
    Field.TYPE_INT32: "int",
    Field.TYPE_INT64: "int",
    Field.TYPE_STRING: "str",
}
HEADER = '''"""What the client returns. Made from records.proto by generate.py: do not edit."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal
'''


def compile_protos(folder: Path) -> FileDescriptorSet:
    with tempfile.NamedTemporaryFile() as output:
        flags = ["--include_imports", "--include_source_info", f"-o{output.name}"]
        command = [*PROTOC, f"-I{folder}", *flags, *SERVICES]
        subprocess.run(command, check=True)
        return FileDescriptorSet.FromString(Path(output.name).read_bytes())


class Records:
    """Turns messages into dataclasses, with their comments as docstrings."""

    def __init__(self, files: FileDescriptorSet) -> None:
        self.enums: dict[str, list[str]] = {}
        # Each message, with its file and its path there, by which comments are found.
        self.messages: dict[str, tuple[DescriptorProto, FileDescriptorProto, list[int]]] = {}
        self.wanted = [f".ballast.v1.{name}" for name in RETURNED]
        for file in files.file:
            for index, message in enumerate(file.message_type):
                self._index(f".{file.package}", message, file, [4, index])

    def _index(
        self, scope: str, message: DescriptorProto, file: FileDescriptorProto, path: list[int]
    ) -> None:
        name = f"{scope}.{message.name}"
        self.messages[name] = (message, file, path)
        for enum in message.enum_type:
            self.enums[f"{name}.{enum.name}"] = [value.name for value in enum.value]
        for index, nested in enumerate(message.nested_type):
            self._index(name, nested, file, [*path, 3, index])

    def _annotation(self, field: Field) -> str:
        if field.type == Field.TYPE_ENUM:
            single = f"Literal{self.enums[field.type_name]}"
        elif field.type != Field.TYPE_MESSAGE:
            single = SCALARS[field.type]
        elif field.type_name == ".ballast.v1.JobSpec":
            return "dict[str, Any]"
        elif field.type_name == ".google.protobuf.Timestamp":
            single = "datetime"
        else:
            message = self.messages[field.type_name][0]
            if message.options.map_entry:
                key, value = map(self._annotation, message.field)
                return f"dict[{key}, {value.removesuffix(' | None')}]"
            single = message.name
            if field.type_name not in self.wanted:
                self.wanted.append(field.type_name)
        if field.label == Field.LABEL_REPEATED:
            return f"list[{single}]"
        may_be_absent = field.HasField("oneof_index") or field.type == Field.TYPE_MESSAGE
        return f"{single} | None" if may_be_absent else single

    def source(self) -> str:
        lines = [HEADER]
        for name in self.wanted:  # It grows meanwhile.
            message, file, path = self.messages[name]
            lines += ["", "@dataclass(frozen=True, kw_only=True, slots=True)"]
            lines += [f"class {message.name}:", *docstring(file, path)]
            for index, field in enumerate(message.field):
                lines.append(f"    {field.name}: {self._annotation(field)}")
                lines += docstring(file, [*path, 2, index])
        return "\n".join(lines)


def docstring(file: FileDescriptorProto, path: list[int]) -> list[str]:
    return [
        f"    {' '.join(place.leading_comments.split())!r}"
        for place in file.source_code_info.location
        if list(place.path) == path and place.leading_comments
    ]


def generate(protos: Path = HERE / "../../proto", package: Path = HERE / "ballast") -> None:
    files = compile_protos(protos.resolve())
    classes = Records(files).source()
    for file in files.file:
        file.ClearField("source_code_info")
    text = f"{classes}\n\n\n_DESCRIPTORS = {files.SerializeToString()!r}\n"
    target = package / "records.py"
    # Running programs may be importing it.
    if not target.exists() or target.read_text() != text:
        target.write_text(text)


if __name__ == "__main__":
    generate(*map(Path, sys.argv[1:]))
