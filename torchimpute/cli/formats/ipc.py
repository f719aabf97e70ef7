"""Arrow's own files (Feather) and streams, which are read whole."""

from collections.abc import Iterator
from typing import BinaryIO

import pyarrow as pa

from ..source import Source, decoding
from .typed import Typed


class ArrowFile(Typed):
    suffixes = (".arrow", ".feather", ".ipc", ".arrows")
    magic = rb"ARROW1|\xff\xff\xff\xff"

    def open(self) -> None:
        with decoding("an Arrow file"), pa.OSFile(str(self.path)) as file:
            self.stream = file.read(6) != b"ARROW1"
            file.seek(0)
            if self.stream:
                reader, self.footer = pa.ipc.open_stream(file), None
                stored = list(reader.iter_batches_with_custom_metadata())
            else:
                reader = pa.ipc.open_file(file)
                self.footer, numbers = reader.metadata, range(reader.num_record_batches)
                stored = list(map(reader.get_batch_with_custom_metadata, numbers))
            self.record_batches = [(len(batch), metadata) for batch, metadata in stored]
            table = pa.Table.from_batches([batch for batch, _ in stored], reader.schema)
            table.validate(full=True)
        self.packed = self.path.stat().st_size < table.get_total_buffer_size()
        self.set_table(table.unify_dictionaries())

    @staticmethod
    def write(tables: Iterator[pa.Table], file: BinaryIO, suffix: str, origin: Source) -> None:
        table = pa.concat_tables(tables).unify_dictionaries()  # a file has one for each column
        own = origin if isinstance(origin, ArrowFile) else None
        options = pa.ipc.IpcWriteOptions(compression="lz4" if own and own.packed else None)
        if suffix == ".arrows" or (own and own.stream and suffix != ".feather"):
            writer = pa.ipc.new_stream(file, table.schema, options=options)
        else:
            footer = own.footer if own else None
            writer = pa.ipc.new_file(file, table.schema, options=options, metadata=footer)
        with writer:
            if not own:
                writer.write_table(table)
                return
            for rows, metadata in own.record_batches * (origin.flags.draws or 1):
                columns = [column[:rows].combine_chunks() for column in table.columns]
                writer.write_batch(pa.record_batch(columns, table.schema), metadata)
                table = table[rows:]
