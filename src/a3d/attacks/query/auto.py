"""The default query attack."""

from typing import ClassVar

from a3d.attacks.attack import Job
from a3d.attacks.goal import Found
from a3d.attacks.losses import LossName
from a3d.attacks.query.base import Query
from a3d.attacks.query.rays import RayS
from a3d.attacks.query.textures import Textures
from a3d.core.errors import InputError


class AutoQuery(Query):
    """The default for a model without gradients. It learns on each image which textures move the scores."""

    name = "auto-query"
    needs_scores: ClassVar[bool] = False
    loss: LossName = "ce"

    def spend(self, job: Job, queries: int) -> Found:
        if not job.oracle.discrete:
            rule = Textures(job.threat, queries - 1, job.oracle.surrogates, fresh=job.start is None)
            return job.drive(job.begin(random=False), rule, self.loss)
        if job.threat.norm not in RayS.norms:
            raise InputError("The model gives only labels, which a3d can attack under linf alone. Give its scores.")
        return RayS().spend(job, queries)
