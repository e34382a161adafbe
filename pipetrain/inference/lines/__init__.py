"""Translating lines as people write them: several sentences, any length, and markup."""
