"""From the engine's outputs to a reply: observers' readers, held text and each route's format."""
