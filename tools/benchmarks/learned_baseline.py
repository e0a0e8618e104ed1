"""A learned baseline: DINOv2 (Oquab et al., 2023), loaded by name from the Hugging Face Hub.

It uses what the copy-detection literature found to help: the class token with the mean patch token, PCA
whitening on the collection, and a score normalized by that of a lower-ranked neighbor.
"""

import faiss
import numpy as np
import torch
from PIL import Image
from transformers import AutoModel

from tools.benchmarks.baselines import HIT_COUNT, load_image, trim_border
from tools.benchmarks.query_sets import map_in_processes

MODEL_NAME, INPUT_SIZE = "facebook/dinov2-small", 224
PIXEL_MEAN, PIXEL_STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
# Among 15 choices of token and whitening, this was within one query of the best on 210 tuning queries.
WHITENED_DIMENSION, WHITENING_POWER, NORMALIZATION_WEIGHT = 256, -0.25, 0.5

torch.set_num_threads(1)


class DinoIndex:
    """Exhaustive search by cosine similarity. A query has a second view if it has a plain border."""

    def __init__(self, paths):
        # Half the time of float32 on a processor that has the instructions.
        self._dtype = torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32
        self._model = AutoModel.from_pretrained(MODEL_NAME, dtype=self._dtype).eval()
        vectors = np.concatenate(
            map_in_processes(lambda path: self._embed_images([load_image(path, INPUT_SIZE)]), paths)
        )
        # Whitening needs many more vectors than dimensions.
        self._whitening = faiss.PCAMatrix(
            vectors.shape[1], min(WHITENED_DIMENSION, len(paths) // 4 + 1), WHITENING_POWER
        )
        self._whitening.train(vectors)
        self._index = faiss.IndexFlatIP(self._whitening.d_out)
        self._index.add(self._whiten_vectors(vectors))

    def search_file(self, path):
        image = load_image(path, 2 * INPUT_SIZE)
        trimmed_image = trim_border(image)
        views = [image, trimmed_image] if trimmed_image.size != image.size else [image]
        scores, labels = self._index.search(self._whiten_vectors(self._embed_images(views)), HIT_COUNT)
        return scores - NORMALIZATION_WEIGHT * scores[:, -1:].clip(0), labels

    def _embed_images(self, images):
        # Resized without the usual center crop, which would discard the margins.
        pixels = np.float32([image.resize((INPUT_SIZE,) * 2, Image.Resampling.BICUBIC) for image in images])
        batch = torch.from_numpy((pixels / 255 - PIXEL_MEAN) / PIXEL_STD).permute(0, 3, 1, 2)
        with torch.inference_mode():
            tokens = self._model(batch.to(self._dtype)).last_hidden_state.float()
        return torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1).numpy()

    def _whiten_vectors(self, vectors):
        faiss.normalize_L2(vectors := self._whitening.apply(vectors))
        return vectors
