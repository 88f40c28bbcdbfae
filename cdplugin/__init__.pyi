"""The whole public API (docs/api.md)."""

from .algorithms.arguments import Batch as Batch
from .algorithms.arguments import HeldOut as HeldOut
from .algorithms.arguments import Outputs as Outputs
from .algorithms.arguments import TrainingSummary as TrainingSummary
from .algorithms.base import Algorithm as Algorithm
from .algorithms.prior_corrected_loss import PriorCorrectedLoss as PriorCorrectedLoss
from .api.auditing import audit as audit
from .api.estimator import PriorCorrectedClassifier as PriorCorrectedClassifier
from .api.estimator import worst_group_scorer as worst_group_scorer
from .api.fitting import fit as fit
from .api.inference import load_run as load_run
from .api.scanning import scan as scan
from .causal.paper_models import appendix_model as appendix_model
from .causal.paper_models import review_model as review_model
from .causal.protocols import Example as Example
from .causal.structural import StructuralModel as StructuralModel
from .core.errors import UserError as UserError
from .datasets.base import AttributeDataset as AttributeDataset
from .datasets.flipped import FlippedTest as FlippedTest
from .datasets.loading import get_dataset as get_dataset
from .evaluation.metrics import metric as metric
from .evaluation.predictions import Predictions as Predictions
from .hosts.trainer import PriorCorrectedTrainer as PriorCorrectedTrainer
from .hosts.wilds.launch import register as register
from .models.base import Classifier as Classifier
from .models.base import ModelSpec as ModelSpec

__version__: str
