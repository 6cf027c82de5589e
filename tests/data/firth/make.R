# Simulates small logistic and Poisson models, and fits them with brglm2. Run `Rscript make.R` in this folder.
library(brglm2)
set.seed(1)
n <- 20
kinds <- c("plain", "complete", "empty cell", "singleton", "no events", "weights and offset")
rows <- answers <- NULL
for (family in c("binomial", "poisson")) for (kind in kinds) {
  x1 <- round(rnorm(n), 2)
  x2 <- if (kind == "singleton") as.numeric(1:n == 1) else as.numeric(1:n <= 6)
  weight <- if (kind == "weights and offset") sample(1:9, n, replace = TRUE) else rep(1, n)
  offset <- if (kind == "weights and offset") round(rnorm(n, 0, 0.5), 2) else rep(0, n)
  eta <- 0.5 * x1 + offset
  events <- if (family == "binomial") rbinom(n, weight, plogis(eta)) else rpois(n, exp(eta + 1))
  if (kind == "complete") events <- if (family == "binomial") as.numeric(x1 > 0) else 3 * (x1 == max(x1))
  if (kind %in% c("empty cell", "singleton", "weights and offset")) events[x2 == 1] <- 0
  if (kind == "no events") events[] <- 0
  y <- if (family == "binomial") events / weight else events
  fit <- glm(y ~ x1 + x2, family = family, weights = weight, offset = offset, method = "brglmFit",
             type = "AS_mean", epsilon = 1e-12, maxit = 10000, slowit = 0.5)
  stopifnot(fit$converged)
  rows <- rbind(rows, data.frame(family, x1, x2, events, weight, offset))
  answers <- rbind(answers, data.frame(family, kind, coef = t(unname(coef(fit))),
                                       stderr = t(unname(sqrt(diag(vcov(fit))))),
                                       deviance = deviance(fit), loglik = as.numeric(logLik(fit))))
}
write.csv(rows, "rows.csv", row.names = FALSE, quote = FALSE)
write.csv(answers, "brglm2.csv", row.names = FALSE, quote = FALSE)
