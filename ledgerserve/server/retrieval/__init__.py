"""The routes that give vectors and scores, in the dialects of OpenAI, SGLang, vLLM and Cohere."""
