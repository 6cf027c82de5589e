# Writes rows.csv, a simulated decay, and answers.csv, what R makes of it. Run it in this folder.
set.seed(1)
t <- seq(0, 5, length.out = 25)
w <- round(runif(25, 0.5, 2), 2)
y <- round(4 * exp(-1.2 * t) + 1 + rnorm(25, 0, 0.15) / sqrt(w), 3)
write.csv(data.frame(t, y, w), "rows.csv", row.names = FALSE)
rows <- read.csv("rows.csv")

tight <- nls.control(tol = 1e-8, nDcentral = TRUE)
full <- nls(y ~ size * exp(-rate * t) + floor, rows, list(size = 3, rate = 1, floor = 0), tight, weights = w)
fixed <- nls(y ~ size * exp(-t) + floor, rows, list(size = 3, floor = 0), tight, weights = w)
capped <- nls(y ~ size * exp(-rate * t) + floor, rows, list(size = 3, rate = 1, floor = 0), algorithm = "port",
  weights = w, upper = c(Inf, 1.05, Inf))
table <- coef(summary(full))
answers <- list(
  coef = table[, 1], stderr = table[, 2], pvalue = table[, 4], cov = vcov(full), rss = deviance(full),
  dispersion = sigma(full)^2, loglik = logLik(full), aic = AIC(full), predict = predict(full, list(t = c(0.1, 7))),
  hc0 = sqrt(diag(sandwich::sandwich(full))), fixed_coef = coef(fixed), fixed_stderr = coef(summary(fixed))[, 2],
  anova = unlist(anova(fixed, full)[2, 5:6]), capped_anova = unlist(anova(fixed, capped)[2, 5:6]),
  capped_aic = AIC(capped), capped_cov = vcov(capped) / sigma(capped)^2, fixed_aic = AIC(fixed)
)
writeLines(sapply(names(answers), \(name) paste(c(name, sprintf("%.12g", answers[[name]])), collapse = ",")), "answers.csv")
