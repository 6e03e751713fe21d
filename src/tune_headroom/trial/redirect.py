"""Sends one loaded library's calls of an imported function elsewhere. For ELF on Linux."""

import ctypes
import mmap
import os
from pathlib import Path
from typing import Any

_LINK_MAP = 2
"""What `dlinfo` is asked for. Its first field is where the library was loaded."""


def import_entries(library: Path, *functions: str) -> list[ctypes.c_void_p]:
    """The writable pointers through which `library` calls these."""
    from elftools.elf.elffile import ELFFile

    with library.open("rb") as file:
        elf: Any = ELFFile(file)
        symbols = elf.get_section_by_name(".dynsym")
        offsets = {
            symbols.get_symbol(relocation["r_info_sym"]).name: relocation["r_offset"]
            for relocation in elf.get_section_by_name(".rela.plt").iter_relocations()
        }
    libc, link_map = ctypes.CDLL(None, use_errno=True), ctypes.POINTER(ctypes.c_size_t)()
    loaded = ctypes.CDLL(str(library), mode=os.RTLD_NOLOAD)
    if libc.dlinfo(ctypes.c_void_p(loaded._handle), _LINK_MAP, ctypes.byref(link_map)):
        raise LookupError(f"{library.name} cannot be found in memory")
    addresses = [link_map[0] + offsets[function] for function in functions]
    for address in addresses:
        page = ctypes.c_void_p(address - address % mmap.PAGESIZE)
        if libc.mprotect(page, mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_WRITE):
            raise OSError(ctypes.get_errno(), f"the entries of {library.name} cannot be written")
    return [ctypes.c_void_p.from_address(address) for address in addresses]
