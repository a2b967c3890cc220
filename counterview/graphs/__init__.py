"""The workflow as a LangGraph graph, and as a LangChain chat model."""
