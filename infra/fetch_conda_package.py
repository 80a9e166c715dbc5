"""Installs one package of conda-forge's into a folder: fetch_conda_package.py PACKAGE FOLDER."""

import asyncio
import os
import sys

from rattler import VirtualPackage, install, solve


async def fetch(package: str, folder: str) -> None:
    records = await solve(["conda-forge"], [package], virtual_packages=VirtualPackage.detect())
    await install(records, folder, show_progress=False)
    # rattler's own threads outlive the call, and can crash an interpreter that is shutting down.
    os._exit(0)


asyncio.run(fetch(*sys.argv[1:]))
