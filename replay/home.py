"""Where this package lies.

Every path into it starts here, so that a file can move without breaking one.
"""

import os

PACKAGE_FOLDER = os.path.dirname(os.path.abspath(__file__))
BOOT_FOLDER = os.path.join(PACKAGE_FOLDER, "record", "boot")
