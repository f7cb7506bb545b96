"""Chat prompts. How many tokens can skip depends on the text, and in random text none can."""

from tests.support.server import Server

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
# Model-written, and not chosen for how much of their answers can skip.
QUESTIONS = [
    "How do vaccines train the immune system?",
    "Write a short email asking my landlord to fix the heating.",
    "Who was Hatshepsut, and why is she remembered?",
    "Write a Python function that checks whether a number is prime.",
    "What should I see on a weekend in Lisbon?",
    "A shirt costs 40 euros after a 20% discount. What did it cost before?",
    "Tell me a short story about a lighthouse keeper.",
    "What is the difference between a stock and a bond?",
    "Why do the seasons change?",
    "How do I make a simple tomato soup?",
    "What were the main causes of the First World War?",
    "Explain what an index does in a SQL database.",
    "I sleep badly before exams. What could help?",
    "Summarise the plot of Macbeth.",
    "How does a heat pump work?",
    "Suggest names for a small bakery, and say why each fits.",
    "What did Marie Curie discover?",
    "How do I undo my last commit in Git?",
    "Is it better to rent or to buy a home?",
    "Write a poem about the first day of winter.",
    "What is the Pythagorean theorem, and how is it used?",
    "Why did the dinosaurs die out?",
    "Plan a first week of running for a beginner.",
    "What is the difference between TCP and UDP?",
    "How does the Canadian parliament pass a law?",
    "Explain inflation to a ten-year-old.",
    "Which languages are spoken in Switzerland, and where?",
    "My houseplant's leaves are turning yellow. What might be wrong?",
    "What is utilitarianism, and what is the main objection to it?",
    "How should I prepare for a job interview?",
    "How do bees make honey?",
    "What happens when I type an address into a web browser?",
]


def prompts(server: Server) -> list[list[int]]:
    """Each question's tokens, in the model's chat template."""
    chats = ([{"role": "user", "content": question}] for question in QUESTIONS)
    return [server.post("/tokenize", messages=chat).json()["tokens"] for chat in chats]
