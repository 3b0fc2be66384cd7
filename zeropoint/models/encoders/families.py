"""The encoder of each `model_type`."""

from zeropoint.models.encoders.bert import BertEncoder
from zeropoint.models.encoders.distilbert import DistilBertEncoder
from zeropoint.models.encoders.encoder import Encoder
from zeropoint.models.encoders.modernbert import ModernBertEncoder
from zeropoint.models.encoders.mpnet import MPNetEncoder
from zeropoint.models.encoders.roberta import RobertaEncoder, XLMRobertaEncoder

ENCODERS: dict[str, type[Encoder]] = {
    "bert": BertEncoder,
    "roberta": RobertaEncoder,
    "xlm-roberta": XLMRobertaEncoder,
    "distilbert": DistilBertEncoder,
    "mpnet": MPNetEncoder,
    "modernbert": ModernBertEncoder,
}
