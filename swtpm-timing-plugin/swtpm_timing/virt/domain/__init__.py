"""Our elements in a domain's XML. Nothing here talks to libvirt, so the hook can use it."""
