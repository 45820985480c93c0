"""Everyday requests to an assistant, two of each kind. A model wrote them for this benchmark, before any was timed."""

CHAT_PROMPTS = {
    "explanation": (
        "Why do we have seasons on Earth? Explain it for a curious teenager.",
        "What is the difference between a debit card and a credit card, and when should I use each?",
    ),
    "story": (
        "Write a short story about a lighthouse keeper who finds a message in a bottle.",
        "Tell me a bedtime story about a hedgehog who is afraid of the dark.",
    ),
    "code": (
        "Write a Python function that returns the five most common words in a text file.",
        "Write a JavaScript function that groups an array of orders by customer and adds up their totals.",
    ),
    "rewriting": (
        "Make this email polite and professional:\n\nhi Dana, the report you sent on Monday has the wrong sales "
        "numbers for March and the chart on page 4 is missing. I need a fixed version by Thursday noon because I "
        "present it to the board on Friday. also tell me who checks these before they go out.",
        "Summarize this notice in a few sentences:\n\nThe town library will close for repairs from June 3 to July 15. "
        "Workers will replace the roof and add a lift to the second floor. During that time, books can be returned "
        "at the town hall, and no late fees will be charged. The children's reading hour moves to the school gym on "
        "Saturdays at ten. Members can still borrow e-books through the library's website.",
    ),
}
