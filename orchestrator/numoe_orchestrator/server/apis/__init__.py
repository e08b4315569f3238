"""The HTTP APIs that clients already speak.

Each API has a request body, which becomes one GenerateRequest, and a translation, which turns the stream of
GenerateReply chunks into that API's events or result.
"""
