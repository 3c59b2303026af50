import numpy as np
import pytest
import torch
from scipy.special import log_softmax, softmax
from scipy.stats import entropy

from mufacet._scmcs.losses import contrastive_loss, discriminator_loss
from mufacet._scmcs.networks import CellAttention, Fusion
from mufacet._scmcs.options import NetworkOptions

MEASURED = np.array([[1, 1, 1, 1, 1, 0], [1, 1, 0, 1, 1, 1], [0, 1, 1, 1, 1, 1]], dtype=float)


def contrastive_reference(logits):
    losses = []
    for first, second in ((0, 1), (0, 2), (1, 2)):
        cells = np.flatnonzero(MEASURED[first] * MEASURED[second])
        joint = np.mean([np.outer(softmax(logits[first, i]), softmax(logits[second, i])) for i in cells], axis=0)
        joint = (joint + joint.T) / 2
        marginals = entropy(joint.sum(0)) + entropy(joint.sum(1))
        information = marginals - entropy(joint.ravel())
        losses.append(-(information + 9 * marginals))
    return np.mean(losses)


def discriminator_reference(logits):
    return -np.mean([log_softmax(logits[modality, cell])[modality] for modality, cell in np.argwhere(MEASURED)])


@pytest.mark.parametrize(
    ("loss", "reference"),
    [
        (lambda logits, measured: contrastive_loss(logits.softmax(2), measured), contrastive_reference),
        (discriminator_loss, discriminator_reference),
    ],
)
def test_loss_matches_its_definition_in_value_and_gradient(loss, reference):
    logits = np.random.default_rng(0).normal(size=(3, 6, 3))
    tensor = torch.tensor(logits, requires_grad=True)
    value = loss(tensor, torch.tensor(MEASURED))
    nudges = 1e-5 * np.eye(logits.size).reshape(-1, *logits.shape)
    differences = [(reference(logits + nudge) - reference(logits - nudge)) / 2e-5 for nudge in nudges]
    assert value.item() == pytest.approx(reference(logits))
    np.testing.assert_allclose(torch.autograd.grad(value, tensor)[0].ravel(), differences, atol=1e-7)


def test_attention_is_a_softmax_over_cells_and_the_bank_stands_in_for_the_minibatch():
    encoded = torch.tensor(np.random.default_rng(0).normal(0, 0.5, (2, 9, 4)), requires_grad=True)
    attention = CellAttention(2).double()
    sharpness, gate = attention.log_sharpness.exp(), attention.gate.sigmoid()
    distances = (encoded[:, :, None] - encoded[:, None]).square().sum(3)
    expected = (1 - gate) * encoded + gate * (-sharpness * distances / 2).softmax(2) @ encoded
    got = attention(encoded)
    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(*(torch.autograd.grad(out.square().sum(), encoded)[0] for out in (got, expected)))

    attention.remember(encoded[:, 1:].repeat(1, 3, 1), batch_size=9)
    torch.testing.assert_close(attention.eval()(encoded[:, :1]), expected[:, :1])


def test_the_embedding_is_commonality_plus_weighted_individualities():
    torch.manual_seed(0)
    fusion = Fusion([3, 5], [1.0, 0.1], NetworkOptions(n_latent=4))
    torch.nn.init.normal_(fusion.common[2].weight)
    fused = fusion(torch.randn(7, 8))
    common = fusion.common(torch.cat([fused.shared[0], fused.shared[1]], dim=1))
    torch.testing.assert_close(fused.embedding, common + fused.individual[0] + 0.1 * fused.individual[1])
    torch.testing.assert_close(fused.shared.sum(2), torch.ones(2, 7))
