"""The two models of "Bias Challenges in Counterfactual Data Augmentation"."""

from cdplugin.causal.structural import StructuralModel

TONES = {  # the paper's Table 1
    ("straightforward", "like"): "positive",
    ("straightforward", "dislike"): "negative",
    ("sarcastic", "like"): "neutral",
    ("sarcastic", "dislike"): "positive",
}


def review_model(sarcasm: float = 0.1, correlation: float = 0.5) -> StructuralModel:
    """x is a review's tone and y its helpfulness (0 or 1); `correlation` is P(like | helpful).

    The content is left out: it depends on y alone, and no change of sentiment touches it. `sarcasm` is the share
    of sarcastic reviewers.

        review_model(sarcasm=0.1).posterior("positive")  # {"dislike": 0.1, "like": 0.9}
    """
    return StructuralModel(
        "z",
        y={0: 0.5, 1: 0.5},
        z=lambda y: {"dislike": 1 - correlation if y else correlation, "like": correlation if y else 1 - correlation},
        reviewer={"straightforward": 1 - sarcasm, "sarcastic": sarcasm},
        x=lambda reviewer, z: TONES[reviewer, z],
    )


def appendix_model() -> StructuralModel:
    """X = Z + 2U, the counterexample that proves Theorem 1.

    appendix_model().invariance_classes(guess=True)  # two classes, where Full augmentation forces one
    """
    return StructuralModel("z", z={-1: 0.5, 1: 0.5}, u={-1: 0.4, 0: 0.2, 1: 0.4}, x=lambda z, u: z + 2 * u)
