"""The retrieval guide's application, and LangChain, LlamaIndex, LiteLLM and Cohere's SDK, against its server."""

import re
from pathlib import Path

import cohere
import litellm
import openai
import pytest
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import OpenAIEmbeddings
from llama_index.core import VectorStoreIndex
from llama_index.core.schema import TextNode
from llama_index.embeddings.openai_like import OpenAILikeEmbedding
from llama_index.llms.openai_like import OpenAILike
from llama_index.postprocessor.jinaai_rerank import JinaRerank
from PIL import Image, ImageDraw

GUIDE = dict(
    re.findall(r"```(\w+)\n(.*?)```", (Path(__file__).parents[2] / "docs/guide/retrieval.md").read_text(), re.S)
)
QUERY, DOCUMENTS = "What do bees make?", ["Cows give milk.", "Bees make honey.", "Paris is in France."]


@pytest.fixture(scope="module")
def url(launch_for_module, tmp_path_factory):
    (path := tmp_path_factory.mktemp("guide") / "rag.yaml").write_text(GUIDE["yaml"])
    server = launch_for_module("--config", path, model=None)
    print(server.log)
    yield server.url
    server.assert_balanced()
    assert "Traceback" not in server.log


def test_the_guides_application(url, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("screenshots").mkdir()
    sign = Image.new("RGB", (1000, 200), "white")
    ImageDraw.Draw(sign).text((30, 60), "The museum opens at 9:30.", fill="black", font_size=70)
    sign.save("screenshots/sign.png")
    exec(GUIDE["python"].replace("http://127.0.0.1:30000", url), application := {})
    assert "12 euros" in capsys.readouterr().out and "9:30" in application["answer"]("When does the museum open?")


def test_langchain(url):
    embeddings = OpenAIEmbeddings(model="embed", base_url=f"{url}/v1", api_key="none", check_embedding_ctx_length=False)
    store = InMemoryVectorStore.from_texts(DOCUMENTS, embeddings)
    assert store.similarity_search(QUERY, k=1)[0].page_content == DOCUMENTS[1]


def test_langchain_is_told_what_to_change(url, monkeypatch):
    # LiteLLM ships OpenAI's vocabulary, which would else be downloaded.
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", str(Path(litellm.__file__).parent / "litellm_core_utils/tokenizers"))
    embeddings = OpenAIEmbeddings(model="embed", base_url=f"{url}/v1", api_key="none")
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        embeddings.embed_documents(DOCUMENTS)


def test_llama_index(url):
    embedder = OpenAILikeEmbedding(model_name="embed", api_base=f"{url}/v1", api_key="none")
    chat = OpenAILike(
        model="chat", api_base=f"{url}/v1", api_key="none", is_chat_model=True, temperature=0, max_tokens=20
    )
    reranker = JinaRerank(model="rerank", base_url=url, api_key="none", top_n=1)
    index = VectorStoreIndex([TextNode(text=text) for text in DOCUMENTS], embed_model=embedder)
    reply = index.as_query_engine(llm=chat, similarity_top_k=3, node_postprocessors=[reranker]).query(QUERY)
    assert [node.text for node in reply.source_nodes] == [DOCUMENTS[1]] and "honey" in str(reply).lower()


@pytest.mark.parametrize("provider", ["openai", "hosted_vllm"])
def test_litellm_embeds(url, provider):
    options = {"model": f"{provider}/embed", "api_base": f"{url}/v1", "api_key": "none"}
    assert [len(one["embedding"]) for one in litellm.embedding(input=DOCUMENTS, **options).data] == [384] * 3
    with pytest.raises(litellm.BadRequestError, match="truncate_prompt_tokens"):
        litellm.embedding(input=["bees " * 300], **options)


@pytest.mark.parametrize("provider", ["hosted_vllm", "cohere"])
def test_litellm_reranks(url, provider):
    reply = litellm.rerank(f"{provider}/rerank", QUERY, DOCUMENTS, top_n=2, api_base=url, api_key="none")
    assert [one["index"] for one in reply.results] == [1, 0]


def test_cohere(url):
    reply = cohere.ClientV2("none", base_url=url).rerank(model="rerank", query=QUERY, documents=DOCUMENTS, top_n=1)
    assert [one.index for one in reply.results] == [1]
