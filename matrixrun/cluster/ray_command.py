"""Ray's command line, without its requests to cloud metadata addresses. Ray has no setting for that.

Run it as `python -m matrixrun.cluster.ray_command start ...`.
"""

import os

from matrixrun.cell import import_hook

if __name__ == "__main__":
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    import_hook.install()
    from ray.scripts.scripts import main

    main()
