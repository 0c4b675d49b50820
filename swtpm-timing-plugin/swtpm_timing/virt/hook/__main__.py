import sys
from xml.etree import ElementTree

from swtpm_timing.errors import Error
from swtpm_timing.virt import hook

_REFUSED = 2

try:
    hook.run(sys.argv[1], ElementTree.parse(sys.stdin.buffer).getroot())
except (Error, OSError) as error:
    print(f"swtpm-timing: {error}", file=sys.stderr)
    sys.exit(_REFUSED)
