"""The default method: from histogram stacks to body coordinates, landmarks and body parts."""
