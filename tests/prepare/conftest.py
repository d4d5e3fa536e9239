from tests.support.compiling import *  # noqa: F403
