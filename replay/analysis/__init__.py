"""From a capture to a verdict, the sample, the cause and a fix. Model code runs elsewhere, so no torch here."""
