"""From a `Finding` to words. Sentences are made here, last, and nothing ever reads them back.

- `rules`: the rules of blame that all frameworks share; the only module that blame imports
- `failure`: puts the summary, the trail, the hint and the remarks together
- `values`, `graphs`, `context`, `training`, `doubts`, `remarks`: the words for the
  `model.findings` so named
- `trends`: what the history of norms says
- `hints`, `hint_rules`, `training_hints`: the advice after "Try:"
"""

from .doubts import obstacle_words
from .failure import amend, explain, first_sentence, summary
from .training import unfaulted_words
from .trends import trend_words
from .words import derivative_words, order_words

__all__ = [
    "amend",
    "derivative_words",
    "explain",
    "first_sentence",
    "obstacle_words",
    "order_words",
    "summary",
    "trend_words",
    "unfaulted_words",
]
