// Starts Swagger UI on /docs. It is a file of its own because the pages allow no inline script.

SwaggerUIBundle({ url: "openapi.json", dom_id: "#swagger-ui", deepLinking: true, validatorUrl: null });
