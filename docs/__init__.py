"""The manual. Its only code is `generate`, which writes the reference pages."""
