"""serve."""

import logging
import math
from typing import Annotated

from typer import Option

from fsl_wfrm.cli import options, running
from fsl_wfrm.errors import require_integer, require_positive

logger = logging.getLogger(__name__)


def serve(
    model: running.ModelOrExport,
    host: Annotated[
        str, Option(help="The address to listen on. 0.0.0.0 lets in other machines, unchecked.")
    ] = "127.0.0.1",
    port: Annotated[int, Option(help="0 takes any that is free.")] = 8000,
    top_k: running.TopK = 1,
    reject: running.Reject = None,
    no_reject: running.NoReject = False,
    queue: Annotated[
        int, Option(help="How many requests may be under way. Further ones get status 503.")
    ] = 64,
    max_megabytes: Annotated[float, Option(help="The largest image file to accept.")] = 32,
    backbone: options.MovedBackbone = None,
    device: options.Device = "auto",
    precision: running.Precision = "fp32",
) -> None:
    """Label images over HTTP."""
    require_integer("--top-k", top_k, 1, math.inf)
    require_integer("--queue", queue, 1)
    require_positive("--max-megabytes", max_megabytes)
    from fsl_wfrm.web import hosting

    hosting.require_web("serve")
    from fsl_wfrm.model.service import Service
    from fsl_wfrm.web.serving import application

    with hosting.listen(host, port) as listener:
        inference = running.Inference(model, backbone, device, precision)
        reject = running.rejection(inference.classifier, reject, no_reject)
        inference.model.require_classes(reject)
        service = Service(inference.runner, queue)
        app = application(service, inference.model.classes, reject, top_k, int(max_megabytes * 1e6))
        logger.info("Serving at %s, with a description at /docs.", hosting.address(listener))
        hosting.run(app, listener)
