"""Holds a reply to a schema, or to a format of tool calls."""
