"""Dated price books. docs/prices.md describes their format."""

from fedfare_billing.prices.book import Instance, Price, PriceBook, Tier
from fedfare_billing.prices.book_file import DEFAULT_BOOK, built_in_books, load_book

__all__ = ["DEFAULT_BOOK", "Instance", "Price", "PriceBook", "Tier", "built_in_books", "load_book"]
