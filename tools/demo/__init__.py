"""All five packages at work on handwritten digits: `tools/run demo`."""
