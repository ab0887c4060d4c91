"""transformers' attn_implementation="flash_attention_2" gives what its plain attention gives."""

import pytest
import torch

pytestmark = pytest.mark.torch_from(2, 9)
SIZES = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}


@pytest.fixture(params=["Llama", "Mistral", "Gemma2"])  # grouped heads; a window; a window and soft-capping
def models(request, real):
    transformers = pytest.importorskip("transformers")

    def build(attention):
        options = {"sliding_window": 3} if request.param != "Llama" else {}
        options |= {"attn_logit_softcapping": 0.05, "head_dim": 8} if request.param == "Gemma2" else {}
        kind = getattr(transformers, f"{request.param}Config")
        config = kind(**SIZES, num_attention_heads=4, num_key_value_heads=2, initializer_range=0.3, **options)
        torch.manual_seed(0)
        return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention).cuda()

    flash = build("flash_attention_2")
    assert flash.config._attn_implementation == "flash_attention_2"
    assert not transformers.utils.is_flash_attn_2_available()
    return flash, build("eager")


def test_padded_packed_and_generated_sequences(models):
    def close(got, want):
        torch.testing.assert_close(got, want, atol=1e-3, rtol=1e-3)

    flash, plain = models
    ids, mask = torch.randint(3, 32, (2, 7)).cuda(), torch.tensor([[0, 0, 1, 1, 1, 1, 1], [1] * 7]).cuda()
    logits = [model(ids, attention_mask=mask).logits[mask.bool()] for model in models]
    close(*logits)
    close(
        *(torch.autograd.grad(out.square().sum(), list(m.parameters())) for out, m in zip(logits, models, strict=True))
    )

    positions = torch.tensor([[0, 1, 2, 3, 4, 0, 1]]).cuda()
    apart = torch.cat([plain(ids[:1, :5]).logits, plain(ids[:1, 5:]).logits], dim=1)
    close(flash(ids[:1], position_ids=positions, use_cache=False).logits, apart)

    texts = [model.generate(ids, attention_mask=mask, max_new_tokens=3, pad_token_id=0) for model in models]
    assert torch.equal(*texts)
