"""The importers, one file a family. The registry loads every module here."""
