"""SAS data sets and transport files, which are only read."""

import re

from .labelled import Labelled

RECORD = 80  # bytes, in a transport file
MEMBER = re.compile(rb"HEADER RECORD\*{7}(MEMBER |MEMBV8 ) HEADER RECORD")


class SasFile(Labelled):
    suffixes, program = (".sas7bdat", ".xpt"), "SAS"
    magic = rb"HEADER RECORD\*{7}LIB|\x00{12}\xc2\xea\x81\x60"

    def open(self) -> None:
        with self.path.open("rb") as file:
            self.transport = file.read(6) == b"HEADER"
        # It has no count of rows, so ReadStat would read a cut file, or run on into the next table.
        data = self.path.read_bytes() if self.transport else b""
        if len(data) % RECORD:
            raise ValueError("this is damaged: it ends within a record of 80 bytes; fetch it again")
        if (count := sum(not found.start() % RECORD for found in MEMBER.finditer(data))) > 1:
            raise ValueError(f"it holds {count} data sets; export each to a file of its own")
        super().open()

    def reader(self) -> str:
        return "read_xport" if self.transport else "read_sas7bdat"
