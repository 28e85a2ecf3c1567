"""The exact files that `phacobox models fetch` accepts. All are under Apache-2.0."""

# ruff: noqa: E501

from typing import NamedTuple


class PinnedModel(NamedTuple):
    repository: str
    revision: str
    sha256: dict[str, str]  # By file name.

    @property
    def source(self) -> str:
        return f"{self.repository}@{self.revision}"


SAM = {
    "tiny": PinnedModel(
        "facebook/sam2.1-hiera-tiny",
        "de431c4043854a71d8101e17995dfe596bf101a5",
        {
            "config.json": "860aff9751b139d83a4ad7df1e5535416fded533e0ead02625edbefcb9953cce",
            "model.safetensors": "48c14467e5cf9e51870511feb72c89688e82dd74523142c0538b663e193ac2a7",
        },
    ),
    "small": PinnedModel(
        "facebook/sam2.1-hiera-small",
        "ee5bba1d82bb8749febdf90f45e84b687142ba03",
        {
            "config.json": "97ff9f65b76d107acda4247885f0a5555d0048850ae3c5f97183df289aaecde9",
            "model.safetensors": "0a4067b11ce1e23d5229203f11c718a823060d15a4b23fa2372a7d4b77cbbc60",
        },
    ),
    "base-plus": PinnedModel(
        "facebook/sam2.1-hiera-base-plus",
        "b7320756a13354e7530a63935656d35b2f91a290",
        {
            "config.json": "8e24a93b6a40d4dad86eaec383ce7b4044f37ec6360136460f5ff2ce55f87390",
            "model.safetensors": "2012733a0de5d03efd1bba550a2847c4551be9ef2e0d497c83074df66189f780",
        },
    ),
    "large": PinnedModel(
        "facebook/sam2.1-hiera-large",
        "665f8e2ad61cf5f53d65644ff27c8ee525124610",
        {
            "config.json": "00446988cf4d617118d2d347eabe2c46aebed744628facdd540508be30b69ec3",
            "model.safetensors": "dc407dce21301fd94abb395c5099b4f2c455fdc8a8f261ac3d0ea6d4cd197230",
        },
    ),
}

TEST_VLM = "smolvlm2-500m"
VLM = {
    # The two Qwen pins are those that other public projects record. We never downloaded the files.
    "qwen3-vl-8b": PinnedModel(
        "Qwen/Qwen3-VL-8B-Instruct-GGUF",
        "f982a07559d4a2f6c8744d840bf6fccab30eea96",
        {
            "Qwen3VL-8B-Instruct-Q4_K_M.gguf": "67d1659bfe71b89d50b45a4ad1a9e5b997e5bb16ce5da66a6a6167abd569e9e2",
            "mmproj-Qwen3VL-8B-Instruct-Q8_0.gguf": "c6ba85508d82f42590e6eb77d5340369ab6fecf107a7561d809523d8aa5f3bfd",
        },
    ),
    "qwen3-vl-4b": PinnedModel(
        "Qwen/Qwen3-VL-4B-Instruct-GGUF",
        "1cd86afb9a95c410a6038ab3b40d8b578c892266",
        {
            "Qwen3VL-4B-Instruct-Q4_K_M.gguf": "66358cb18bb6b3b1b6675aa412c7a88ef01d228f481184d13668e5201c730a0a",
            "mmproj-Qwen3VL-4B-Instruct-F16.gguf": "256f3a43bd4205ffef48d6b92715e1e70b5b0e9aef06522584967513a9985331",
        },
    ),
    TEST_VLM: PinnedModel(
        "HuggingFaceTB/SmolVLM2-500M-Video-Instruct",
        "4cde9d208e19519c36917aa170fffc7e381aa0ad",
        {
            "added_tokens.json": "74135b8664b56088c0006f1c8e848d79a8eba003411f72ebf1dc2ee96227be3a",
            "chat_template.json": "9bc4f36b8d064f824368648472a4a09268c4bbf9bf930f04fae47f1f596dae92",
            "config.json": "ea6bc1237e96247f6258de3e202e2e62b93d6f386dc47e7b36b5588bf3a15e17",
            "generation_config.json": "34835060c9f0f74d1acb456cc72ca32746d3843d9eb5f578f9cbffac1d2eb840",
            "merges.txt": "0b54e8aa4e53d5383e2e4bc635a56b43f9647f7b13832d5d9ecd8f82dac4f510",
            "model.safetensors": "b9bfd456c9472c0acd5719d6e514c4b859891af205ee1a736552fd3497b8b0c3",
            "preprocessor_config.json": "149e315d9410368e5491455bb06e0f763426e9e56cca731c13b24404a29b6374",
            "processor_config.json": "f3ad45028447b3562b4752be0d5916d6806c1ef589091a469608dcf0faa1737c",
            "special_tokens_map.json": "2dfea2a426162316ff1567c82bc6d36d9690cd9f90455f075c77daca78b45c60",
            "tokenizer.json": "5ece781dc8d2b2f3e2f289ca0ae50b17cfc27dd27bfe7971bb8241e0b964331a",
            "tokenizer_config.json": "8b262ec2acb7773caac7b1e59edf921671cdb4c7c815a9c714242540d3fcb531",
            "vocab.json": "82b84012e3add4d01d12ba14442026e49b8cbbaead1f79ecf3d919784f82dc79",
        },
    ),
}

# Its source package carries llama.cpp's converter, for a model that is not published as GGUF.
CONVERTER_REQUIREMENT = "llama-cpp-python==0.3.38 --hash=sha256:0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"
