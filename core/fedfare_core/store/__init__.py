"""Where bytes live: a folder, or a prefix in an S3 bucket."""

from fedfare_core.store.base import MissingKeyError, Requests, Store, StoreError
from fedfare_core.store.folder import FolderStore

__all__ = ["FolderStore", "MissingKeyError", "Requests", "Store", "StoreError"]
