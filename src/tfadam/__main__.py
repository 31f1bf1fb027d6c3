import sys

from tfadam._cli import main

sys.exit(main())
